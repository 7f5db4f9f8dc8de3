"""The work that is timed. Each module's `ROWS` give our contenders, the peers and the answers."""

import importlib
import pkgutil

ROWS = {
    name: row
    for module in pkgutil.iter_modules(__path__)
    for name, row in importlib.import_module(f"{__name__}.{module.name}").ROWS.items()
}
