"""Tools made from typed functions, and the rules by which their calls run."""

from jac_proto.tools.tool import Approve, Tool, Toolbox, ToolContext, ToolError, ToolLike

__all__ = ["Approve", "Tool", "ToolContext", "ToolError", "ToolLike", "Toolbox"]
