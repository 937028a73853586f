from jac_proto import Tool, ToolContext

CONTEXT = ToolContext("call_1", print)


def run(tool, /, **arguments):
    tool = tool if isinstance(tool, Tool) else Tool(tool)
    return tool.bind(tool.fit(arguments), CONTEXT)()


def taking(hint, *default):
    """A tool that returns its one argument, `x`."""

    def tool(x):
        return x

    tool.__annotations__, tool.__defaults__ = {"x": hint}, default
    return tool


def nodes(schema):
    """Every object in a schema."""
    if isinstance(schema, dict):
        yield schema
        schema = list(schema.values())
    for member in schema if isinstance(schema, list) else ():
        yield from nodes(member)
