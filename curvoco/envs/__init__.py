"""Environments: where the losses come from, each written for one trajectory."""

from curvoco.envs.adversaries import SEA, Adversary, Contrarian, Zigzag
from curvoco.envs.attacks import FlipAttack, PrintedAttack, RepairedAttack, ZigzagAttack
from curvoco.envs.coins import BetaCoin, Coin, HiddenSign, IndependentCoins
from curvoco.envs.corrupted import Corrupted
from curvoco.envs.curved import StronglyConvex
from curvoco.envs.data import Data, Portfolio
from curvoco.envs.gradients import Gaussian, Sphere
from curvoco.envs.hinted import Hinted
from curvoco.envs.protocol import Environment
from curvoco.envs.sequence import Sequence
from curvoco.envs.stochastic import Stochastic
from curvoco.envs.synthetic import ExpConcave, Hinge, LeastSquares, Logistic

__all__ = [
    "SEA",
    "Adversary",
    "BetaCoin",
    "Coin",
    "Contrarian",
    "Corrupted",
    "Data",
    "Environment",
    "ExpConcave",
    "FlipAttack",
    "Gaussian",
    "HiddenSign",
    "Hinge",
    "Hinted",
    "IndependentCoins",
    "LeastSquares",
    "Logistic",
    "Portfolio",
    "PrintedAttack",
    "RepairedAttack",
    "Sequence",
    "Sphere",
    "Stochastic",
    "StronglyConvex",
    "Zigzag",
    "ZigzagAttack",
]
