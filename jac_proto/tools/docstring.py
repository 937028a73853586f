"""The descriptions of parameters in a Google, NumPy or Sphinx docstring."""

import re

# The parser drops prose that it has no place for, so it is given only the parameters' section.
_INDENTED = r"(?:\n+[ \t].*)"
_SECTIONS = {
    "GOOGLE": rf"^(?:Args|Arguments|Parameters|Params):[ \t]*{_INDENTED}+",
    "NUMPYDOC": rf"^(?:Other )?Parameters\n-+(?:\n+[*\w, ]+(?::.*)?$(?!\n-){_INDENTED}*)+",
    "REST": rf"^:(?:param|parameter|arg|argument|key|keyword|type) .*{_INDENTED}*",
}


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text without its section on parameters, and what that section says of each."""
    for style, pattern in _SECTIONS.items():
        if sections := re.findall(pattern, text, re.MULTILINE):
            import docstring_parser as parser

            try:
                parsed = parser.parse("\n".join(["", *sections]), parser.DocstringStyle[style])
            except parser.ParseError:
                break
            described = {
                name.strip(): parameter.description
                for parameter in parsed.params
                for name in parameter.arg_name.split(",")
                if parameter.description
            }
            return re.sub(rf"{pattern}\n*", "", text, flags=re.MULTILINE).strip(), described
    return text, {}
