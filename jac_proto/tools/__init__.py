"""Tools made from typed functions, and the machine that runs their calls."""

from jac_proto.tools.runner import (
    AbandonCall,
    ApproveCall,
    StartCall,
    ToolAction,
    ToolOutcome,
    ToolRunner,
)
from jac_proto.tools.tool import Approve, Tool, Toolbox, ToolContext, ToolError, ToolLike

__all__ = [
    "AbandonCall",
    "Approve",
    "ApproveCall",
    "StartCall",
    "Tool",
    "ToolAction",
    "ToolContext",
    "ToolError",
    "ToolLike",
    "ToolOutcome",
    "ToolRunner",
    "Toolbox",
]
