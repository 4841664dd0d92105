"""Settings: values that set-up chooses and that a load would overwrite, such as a rate or a decay.

A snapshot records what set-up chose. After a load, one that set-up now chooses otherwise holds if
`changed=` covers it, and is named in a warning if not. `settings` reads them, `schedules` works out the
rates that follow from new ones, and `ledger` keeps the record and compares it.
"""

from .ledger import Ledger

__all__ = ["Ledger"]
