"""Files as people save them give the right numbers, or a message that names the cause."""

import io
import struct
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from test_cli import as_json, npy, scratch_folder, vpsde  # noqa: F401

from vpsde_jax import from_diffusers

DDPM = np.linspace(1e-4, 0.02, 1000)


def archive(member, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(member, content)
    return buffer.getvalue()


def refusal(line):
    return as_json(line, 2)["error"]


READERS = ["schedule --schedule {}", "verify --x0 {}", "check {} --x0 1 --ts 1"]
TENSORS = b'{"betas":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
OTHER_FORMATS = {
    "v1.yaml": (b"# SD\nmodel:\n  linear_start: 0.00085\n", "is YAML"),
    "b.pt": (archive("b/data.pkl", b"\x80\x02."), "torch.load"),
    "b.safetensors": (struct.pack("<Q", len(TENSORS)) + TENSORS + b"\xff" * 4, "load_file"),
}


@pytest.mark.parametrize("renamed", [None, "b.json", "b.npy"])
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_named(name, renamed):
    content, message = OTHER_FORMATS[name]
    path = Path(renamed or name)
    path.write_bytes(content)
    for line in READERS:
        assert message in refusal(line.format(path))
    with pytest.raises(ValueError, match=f"{message}.*np.save"):
        from_diffusers(path)


@pytest.mark.parametrize("line", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.ones((4, 1), jnp.bfloat16)), "bfloat16"),
        (npy(np.ones((4, 1))).replace(b"}", b" "), "damaged"),
        (npy(np.ones((4, 1))).replace(b"(4, 1)", b"(-4,1)"), "damaged"),
        (npy(np.ones((4, 1))).replace(b"'descr'", b"[1,2,3]"), "damaged"),
        (npy(np.ones((4, 1))) * 2, "more than one array"),
    ],
    ids=range(5),
)
def test_unreadable_arrays(line, content, message):
    Path("a.npy").write_bytes(content)
    assert message in refusal(line.format("a.npy"))


@pytest.mark.parametrize(("offset", "value", "message"), [(8, 1, "encrypted"), (10, 9, "method")])
def test_archives_that_python_cannot_open(offset, value, message):
    content = bytearray(archive("samples.npy", npy(np.ones((4, 1)))))
    content[content.index(b"PK\x01\x02") + offset] = value  # The member's flags, or its method.
    Path("a.npz").write_bytes(content)
    assert message in refusal("check a.npz --x0 1 --ts 1")
