"""Tools that measure. CONTRIBUTING.md has their commands."""
