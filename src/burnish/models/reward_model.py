from burnish.models.causal_lm import RewardModel as RewardModel  # delete this module once nothing imports it
