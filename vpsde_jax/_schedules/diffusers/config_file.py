"""Find and read a scheduler_config.json."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path

from .fields import Config

# Room for MAX_ENTRIES trained betas at full precision, one to a line.
MAX_FILE_BYTES = 64 * 2**20


def find_config(path: Path) -> Path:
    """The file that `from_diffusers` reads for a path, which may be a folder."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Nothing is downloaded: for a model on the Hugging Face Hub, "
            "save its scheduler/scheduler_config.json and pass that path."
        )
    if not path.is_dir():
        return path
    for folder in (path / "scheduler", path):
        if (candidate := folder / "scheduler_config.json").is_file():
            return candidate
    raise FileNotFoundError(
        f"{path} holds neither scheduler/scheduler_config.json nor scheduler_config.json. "
        "Pass the path of the config file itself."
    )


def read_config(path: Path) -> Config:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(
            f"The file is over the limit of {MAX_FILE_BYTES // 2**20} MiB for a config. "
            "Pass the model's scheduler_config.json, not its weights."
        )
    try:
        config = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(_why_not_json(error)) from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"The file is not readable as JSON text ({error}). "
            "Pass the model's scheduler_config.json, saved as UTF-8."
        ) from None
    if not isinstance(config, dict):
        raise ValueError(
            f"The file holds {reprlib.repr(config)}, which is not a scheduler config. "
            "Pass the model's scheduler_config.json or, for a list of betas, use Discrete(betas), "
            "which is betas:FILE on the command line."
        )
    return config


@contextlib.contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.lstrip()
    if not text:
        return "The file is empty. Download or save the config again."
    if re.search(r"^<{7}", text, re.MULTILINE):
        return "The file has an unresolved merge conflict. Keep one side and delete the markers."
    if text.startswith("<"):
        return "The file is HTML or XML, perhaps a saved web page. Download the raw JSON file."
    return f"The file is not valid JSON ({error}). Correct it, or download it again."
