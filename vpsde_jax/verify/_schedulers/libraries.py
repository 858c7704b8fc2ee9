"""torch and diffusers, imported only when an audit needs them."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._schedules.diffusers_config import find_config, from_diffusers, read_config


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"An audit runs the scheduler's own code, which needs {name}. Run `pip install "
            '"vpsde-jax[audit]"`, or `pip install ".[audit]"` in a checkout.'
        ) from error


def load_scheduler(source: str | os.PathLike[str]) -> Any:
    """The scheduler of a config file or a model's folder. Only diffusers' own classes are built."""
    from_diffusers(source)  # It says what is wrong with a bad config, and needs no torch.
    config = read_config(find_config(Path(source).expanduser()))
    name = config.get("_class_name")
    if name is None:
        raise ValueError(
            f"{source} has no _class_name, so it does not say which sampler to audit. Add one, "
            'such as "DDIMScheduler".'
        )
    library("torch")
    with quietly():
        diffusers = library("diffusers")
        kind = getattr(diffusers, str(name).removeprefix("Flax"), None)
        if kind is None:
            raise ValueError(f"diffusers {diffusers.__version__} has no {name}. Upgrade it.")
        try:
            return kind.from_config(dict(config))
        except (NotImplementedError, TypeError) as error:
            raise ValueError(f"diffusers cannot build a {name} from {source}: {error}") from error


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """On arrays this small, torch's threads gain nothing, and on a busy machine they wait."""
    torch = library("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """An audit runs a scheduler dozens of times, and each run would repeat its warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging = library("diffusers").utils.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
