"""Numerical tests of what a game's regret depends on and its constructors cannot verify."""

from curvoco.game.validation.dispatch import ValidationCache, validate_game

__all__ = ["ValidationCache", "validate_game"]
