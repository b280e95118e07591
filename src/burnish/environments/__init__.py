"""Ready-made tools and environments. Each but `group_seed` needs the extra of its name."""

from burnish.environments.mcp import MCPTools
from burnish.environments.suites import ReasoningGym, TextArena, group_seed

__all__ = ["MCPTools", "ReasoningGym", "TextArena", "group_seed"]
