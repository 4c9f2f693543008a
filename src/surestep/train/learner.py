"""The name by which `bench` imports the trainer."""

from surestep.train.trainer import Trainer as Learner

__all__ = ["Learner"]
