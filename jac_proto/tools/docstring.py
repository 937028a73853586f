"""The descriptions of parameters in a Google, NumPy or Sphinx docstring."""

import re

# The parser drops prose that it has no place for, so it is given only the parameters' section.
_INDENTED = r"(?:\n+[ \t].*)"
_NAMES = r"[*\w]+(?:, *[*\w]+)*"
_SECTIONS = {
    "GOOGLE": rf"^(?:Keyword )?(?:Args|Arguments|Parameters|Params):[ \t]*{_INDENTED}+",
    "NUMPYDOC": rf"^(?:Other )?Parameters\n-+(?:\n+{_NAMES} *(?::.*)?$(?!\n-){_INDENTED}*)+",
    "REST": rf"^:(?:param|parameter|arg|argument|key|keyword|type) .*{_INDENTED}*",
}


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text without its sections on parameters, and what they say of each parameter."""
    for style, pattern in _SECTIONS.items():
        if sections := re.findall(pattern, text, re.MULTILINE):
            import docstring_parser as parser

            try:
                parsed = [
                    parser.parse("\n" + each.removeprefix("Keyword "), parser.DocstringStyle[style])
                    for each in sections
                ]
            except parser.ParseError:
                break
            described = {
                name.strip(): parameter.description
                for section in parsed
                for parameter in section.params
                for name in parameter.arg_name.split(",")
                if parameter.description
            }
            return re.sub(rf"{pattern}\n*", "", text, flags=re.MULTILINE).strip(), described
    return text, {}
