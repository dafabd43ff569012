"""A MkDocs hook that adds a page of the API reference for dpr and for each module that it exports."""

from collections.abc import Iterator

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel


class ExampleHeadings(griffe.Extension):
    """Griffe shows the lines of a doctest as code only under the heading `Examples:`, and dpr writes `Example:`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def public_modules(module: griffe.Module | griffe.Alias) -> Iterator[str]:
    """The module's name, and the names of the modules that can be reached from it through `__all__`."""
    yield module.path
    for name in module.exports or ():
        if module[name].is_module:
            yield from public_modules(module[name])


def on_files(files: Files, config: MkDocsConfig) -> Files:
    package = griffe.load("dpr", search_paths=[f"{config.docs_dir}/.."])
    pages = {"index" if name == "dpr" else name: f"# {name}\n::: {name}" for name in public_modules(package)}
    pages["dpr.types"] = "# dpr.types\n::: dpr.types\n    options: {show_if_no_docstring: true}"
    for name, content in pages.items():
        files.append(File.generated(config, f"{name}.md", content=content, inclusion=InclusionLevel.INCLUDED))
    return files
