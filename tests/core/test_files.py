import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from vpsde_jax._core.files import SampleFile, naming_other_formats

SAMPLES = np.arange(30, dtype="f4").reshape(5, 3, 2)


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def archive(member, content=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(member, content)
    return buffer.getvalue()


@pytest.fixture
def file_of(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content)
        return tmp_path / "file"

    return write


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_chunks_make_up_the_array(save, order, file_of):
    file = SampleFile(file_of(saved(save, np.asarray(SAMPLES, order=order))))
    chunks = list(file.chunks(2))
    assert [len(chunk) for chunk in chunks] == [2, 2, 1]
    assert_array_equal(np.concatenate(chunks), SAMPLES, strict=True)
    assert_array_equal(file.whole(), SAMPLES, strict=True)
    assert file.extra("ts") is None


@pytest.mark.parametrize("others", [{"Samples": SAMPLES, "b": 0}, {"xs": SAMPLES, "run": "{}"}])
def test_the_samples_are_found_among_other_arrays(others, file_of):
    file = SampleFile(file_of(saved(np.savez, ts=[1, 2, 3], x0=0, **others)))
    assert file.shape == SAMPLES.shape
    assert_array_equal(file.extra("ts"), [1, 2, 3])


NPY = saved(np.save, SAMPLES)
REFUSED = [
    (NPY[:-1], "truncated"),
    (archive("samples.npy", NPY[:-1]), "truncated"),
    (saved(np.savez, SAMPLES)[:-30], "truncated"),
    (NPY + NPY, "more than one array"),
    (NPY.replace(b"(5, 3, 2)", b"(-5, 3,2)"), "header is damaged, and gives"),
    (NPY.replace(b"(5, 3, 2)", b"(5, 3, 2("), "header"),
    (saved(np.save, np.array([None])), "pickled"),
    (saved(np.save, np.zeros(2, "V2")), "bfloat16"),
    (saved(np.save, np.zeros(2, bool)), "real numbers"),
    (saved(np.savez, a=1, b=2), "is named samples"),
    (b"1, 2, 3", "not a .npy or .npz"),
    (b"\x80\x04.", "a Python pickle"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_file_gets_its_cause(content, message, file_of):
    with pytest.raises(ValueError, match=message):
        list(SampleFile(file_of(content)).chunks(2))


def test_an_array_that_is_read_whole_must_fit(file_of):
    header = {"descr": "<f4", "fortran_order": True, "shape": (10**8, 10**7)}
    content = archive("samples.npy", saved(np.lib.format.write_array_header_1_0, header))
    file = SampleFile(file_of(content))
    with pytest.raises(ValueError, match="needs 12,000,000.13 GB"):
        file.whole()
    with pytest.raises(ValueError, match="Fortran order needs 4,000,000.13 GB"):
        next(file.chunks(1))


NAMED = [
    (archive("model/data.pkl"), "is a PyTorch file"),
    (archive("_rels/.rels"), "is a spreadsheet"),
    (b"version https://git-lfs", "is a Git LFS pointer"),
    (b"# A comment\nbeta-start: 1", "is YAML"),
    (b"- 0.1\n- 0.2", "is YAML"),
    (b"betas:\n0.1\n0.2", "the reader's own"),
    (b"-0.1 x", "the reader's own"),
    (NPY, "is a NumPy array"),
]


@pytest.mark.parametrize(("content", "message"), NAMED, ids=[message for _, message in NAMED])
def test_only_a_known_format_replaces_a_readers_error(content, message, file_of):
    with pytest.raises(ValueError, match=message), naming_other_formats(file_of(content)):
        raise ValueError("the reader's own")
