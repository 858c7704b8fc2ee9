"""How Sphinx builds the manual. `scripts/docs` runs it.

The source folder is the repository's root, so a link means the same here as in a checkout.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

import vpsde_jax

project = "vpsde_jax"
release = vpsde_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build"]  # Or else Sphinx walks through the virtual environments.
myst_heading_anchors = 3
smartquotes = False  # A quoted word is often a value to type.

default_role = "literal"  # Backticks in a docstring mean code, as in Markdown.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False  # A method is shown once, on the class that describes it.
napoleon_numpy_docstring = False
napoleon_use_ivar = True
napoleon_attr_annotations = False  # The * in a shape would be read as emphasis.
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """List every page in the sidebar, in the order of the README's table."""
    if page != root_doc:
        return
    in_table = re.findall(r"^\|.*?\]\((docs/[\w-]+)\.md", source[0], re.MULTILINE)
    pages = dict.fromkeys([*in_table, *sorted(app.env.found_docs - {root_doc})])
    source[0] += "\n".join(["", "```{toctree}", ":hidden:", "", *pages, "```", ""])


def signature_as_written(
    app: Sphinx, kind: str, name: str, value: Any, *_: Any
) -> tuple[str, str | None] | None:
    """Read a signature from the source. Evaluated, an alias such as `Numbers` fills three lines."""
    if kind not in ("function", "method", "class"):
        return None
    function = inspect.unwrap(value.__init__ if kind == "class" else value)
    if kind == "class" and "Args:" not in value.__doc__:
        return "", None  # A result, whose fields are listed as attributes.
    if not (hasattr(function, "__code__") and Path(inspect.getfile(function)).exists()):
        return None  # A dataclass's constructor has no source.
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = unquoted(node.annotation)
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(definition.args))
    return f"({arguments})", None if kind == "class" else ast.unparse(unquoted(definition.returns))


def unquoted(annotation: Any) -> Any:
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return ast.Name(annotation.value) if is_quoted else annotation


def skip_fields(app: Sphinx, kind: str, name: str, value: Any, *_: Any) -> bool | None:
    """A class's docstring lists its fields, so only methods and properties get an entry."""
    is_method = inspect.isfunction(value) or inspect.ismethod(value)
    has_entry = is_method or isinstance(value, property | classmethod | staticmethod)
    return True if kind == "class" and not has_entry else None


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-signature", signature_as_written)
    app.connect("autodoc-skip-member", skip_fields)
