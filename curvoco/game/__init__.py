"""One round and one trajectory: the only place where a learner meets an environment."""

from curvoco.game.protocol import MAX_ROUNDS, Game, Report
from curvoco.game.trajectory import Rollout, checked_record, rollout

__all__ = ["MAX_ROUNDS", "Game", "Report", "Rollout", "checked_record", "rollout"]
