"""Running one job in several processes. This package needs only torch."""
