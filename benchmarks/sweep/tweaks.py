"""What single architectures need beyond small sizes: settings that published configs have and the defaults lack."""

from typing import Any

TWEAKS: dict[str, dict[str, Any]] = {}
