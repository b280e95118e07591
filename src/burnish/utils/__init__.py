"""What every layer uses. The names below need no torch, which `burnish --help` must not import."""

from burnish.utils.errors import BurnishError, InputError, RunError, first_line, require_package, suggest
from burnish.utils.imports import Integers, pause_gc, recompile_limit_name, require_torch, torch_version
from burnish.utils.logging import escape_control_chars, logger, plural, show, show_marked, verbosity
from burnish.utils.process import is_main_process, process_info
