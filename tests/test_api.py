"""Every public function and class has the docstring that the API reference needs."""

import enum
import inspect
import re
import typing

import pytest

import dpr


def public_items(module):
    """The functions and classes in `__all__`, or else the module's own, and those of the modules that it lists."""
    own = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        item = getattr(module, name)
        if inspect.ismodule(item):
            yield from public_items(item)
        elif inspect.isclass(item) or inspect.isfunction(inspect.unwrap(item)):
            yield item


def arguments(item):
    """The names of a function's arguments, a class's fields or an enumeration's members."""
    if isinstance(item, enum.EnumType):
        return list(item.__members__)
    if inspect.isclass(item):
        is_plain_exception = issubclass(item, Exception) and "__init__" not in vars(item)
        if is_plain_exception or typing.Protocol in item.__bases__:
            return []
    return list(inspect.signature(item).parameters)


def omissions(item):
    text = inspect.cleandoc(item.__doc__ or "")
    entries = "".join(re.findall(r"^(?:Args|Attributes):\n((?: .*\n?|\n)*)", text, re.MULTILINE))
    described = re.findall(r"^    \**(\w+)(?: \(.*?\))?: +\S", entries, re.MULTILINE)
    missing = [name for name in arguments(item) if name not in described]
    has_result = not inspect.isclass(item) and inspect.signature(item).return_annotation not in (None, "None")
    if has_result and not re.search(r"^(Returns|Yields):\n +\S", text, re.MULTILINE):
        missing.append("Returns:")
    if not re.search(r"^Examples?:\n.*>>> ", text, re.MULTILINE | re.DOTALL):
        missing.append("Example:")
    return missing


PUBLIC = {f"{item.__module__}.{item.__name__}": item for item in public_items(dpr)}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_gives_the_arguments_the_result_and_an_example(name):
    assert omissions(PUBLIC[name]) == []


def test_omissions_are_found():
    def scale(x, factor):
        """Multiply x by the factor.

        Args:
            x: A number.
        """

    assert omissions(scale) == ["factor", "Returns:", "Example:"]
    assert {"dpr.stl.formula.until", "dpr.tasks.catalogue.load", "dpr.policy.policy.Policy"} <= PUBLIC.keys()
