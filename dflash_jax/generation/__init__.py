"""From prompts to the target's answers: in process or by a server, and the journal.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
