"""Tools made from typed functions, and the rules by which their calls run."""

from jac_proto.tools.tool import Tool, Toolbox, ToolContext, ToolError, ToolLike

__all__ = ["Tool", "ToolContext", "ToolError", "ToolLike", "Toolbox"]
