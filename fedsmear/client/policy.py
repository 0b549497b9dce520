"""What a lab is willing to release."""

from fedsmear.configs.schema import Frozen


class Policy(Frozen):
    answers_alone: bool = False  # answers that are not summed with other labs'
