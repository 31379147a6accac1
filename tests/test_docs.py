"""Runs each page's Python blocks in order, and checks the public docstrings."""

import doctest
import importlib
import inspect
import pkgutil
import re

import jax
import matplotlib
import pytest

from tests.native import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# `jax_dcn.onnx` has no names. `jax_dcn.torchax` needs torch, so tests/torchax runs its example.
MODULES = ["jax_dcn", "jax_dcn.nnx", "jax_dcn.linen", "jax_dcn.compat", "jax_dcn.plot"]
# These pass `*args` or `**kwargs` on, to a function or to a layer's constructor.
FORWARDING = (".count_flops", ".from_conv", ".from_torch", ".make_deformable", ".results_saveable")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def public_objects():
    """Every public function and class, and the classes' public methods, by dotted name."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, value
            for base in value.__mro__ if inspect.isclass(value) else ():
                if base.__module__.startswith("jax_dcn"):
                    for member in filter(is_public, vars(base)):
                        if is_our_function(getattr(value, member)):
                            yield f"{path}.{member}", getattr(value, member)


def is_public(name):
    return name == "__call__" or not (name.startswith("_") or name == "setup")


def is_our_function(value):
    """Linen adds methods to a class, and a layer's attributes may default to JAX's functions."""
    return inspect.isroutine(value) and value.__module__.startswith("jax_dcn")


PUBLIC = dict(public_objects())


def sections(docstring):
    """The indented text under each heading, such as `Args:`."""
    return dict(re.findall(r"^(\w+):\n((?:    .*\n|\n)+)", docstring + "\n", re.MULTILINE))


def own_arguments(name):
    found = sections(inspect.cleandoc(PUBLIC[name].__doc__))
    return re.findall(r"^    \**(\w+): \S", found.get("Args", ""), re.MULTILINE)


def referred_to(name):
    """The public names that a docstring links to before its first heading."""
    opening = re.split(r"^\w+:$", inspect.cleandoc(PUBLIC[name].__doc__), flags=re.MULTILINE)[0]
    return re.findall(r"\[`(jax_dcn[\w.]+)`\]\[\]", opening)


def described_arguments(name):
    return set(own_arguments(name)).union(*map(described_arguments, referred_to(name)))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_real_signature_and_a_full_docstring(name):
    value = PUBLIC[name]
    is_class = inspect.isclass(value)
    parameters = dict(inspect.signature(value.__init__ if is_class else value).parameters)
    for implicit in ("self", "parent", "name") if name.startswith("jax_dcn.linen") else ("self",):
        parameters.pop(implicit, None)

    hidden = [p for p in parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert not hidden or name.endswith(FORWARDING)

    assert set(own_arguments(name)) <= set(parameters) <= described_arguments(name)
    found = sections(inspect.cleandoc(value.__doc__))
    # A method may say no more than that it is like another, which has the rest.
    if not (value.__doc__.startswith("As [") and referred_to(name)):
        assert is_class or found.get("Returns")
        assert ">>> " in found.get("Examples", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>> " in PUBLIC[name].__doc__])
def test_the_example_in_a_docstring(name):
    """An example starts with no names defined, so it works when it is pasted."""
    matplotlib.use("agg")
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    with jax.enable_x64(False):
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_the_reference_lists_every_public_module():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    found = [module.name for module in pkgutil.iter_modules([str(ROOT / "jax_dcn")], "jax_dcn.")]
    public = ["jax_dcn", *(name for name in found if "._" not in name)]
    assert sorted(listed) == sorted(public) == sorted([*MODULES, "jax_dcn.onnx", "jax_dcn.torchax"])


def test_nnx_and_linen_have_the_same_names():
    nnx, linen = map(importlib.import_module, ("jax_dcn.nnx", "jax_dcn.linen"))
    # It changes a model in place, and Linen's are immutable.
    assert set(nnx.__all__) - {"make_deformable"} == set(linen.__all__)


def test_the_readmes_links():
    """MkDocs checks those of the other pages."""
    links = re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert links
    for link, anchor in links:
        assert (ROOT / link).exists(), link
        assert not anchor or anchor in anchors(ROOT / link), f"{link}#{anchor}"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def code_on(page):
    """All that is written as code, in blocks or within a sentence."""
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    """Its make targets, modules, files and names. A page with no Python has no other test."""
    code, makefile = code_on(page), (ROOT / "Makefile").read_text()
    missing = [t for t in re.findall(r"\bmake ([a-z][\w-]+)", code) if f"\n{t}:" not in makefile]
    folders = "benchmarks|docs|flax_examples|jax_dcn|tests|xla_ffi"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.*]*[\w*]", code)
    missing += [path for path in paths if not any(ROOT.glob(path))]
    modules = re.findall(r"-m ((?:benchmarks|flax_examples|tests)\.[\w.]+)", code)
    missing += [m for m in modules if not (ROOT / f"{m.replace('.', '/')}.py").exists()]
    names = set(re.findall(r"\bjax_dcn\.((?:nnx\.|linen\.|compat\.|plot\.)?[a-zA-Z]\w*)", code))
    known = {*PUBLIC, *MODULES, "jax_dcn.onnx", "jax_dcn.torchax"}
    missing += [name for name in names if f"jax_dcn.{name}" not in known]
    assert missing == []
    # These blocks need other environments, in which tests/onnx and tests/torchax run them.
    for block in blocks(page, "py"):
        compile(block, str(page), "exec")


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {"__name__": "__main__"}
    with jax.enable_x64(False):
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), namespace)
