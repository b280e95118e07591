"""Loading transformers models and running them on packed batches. The layers above use the names below."""

from burnish.models.batch import Groups, TokenBatch, TokenBudget
from burnish.models.causal_lm import CausalLM, RewardModel
from burnish.models.estimate import Workload
from burnish.models.frozen import AnyPolicy, FrozenPolicy
from burnish.models.loading import ModelSource, model_name
from burnish.models.parts import embedding_rows, position_limit
from burnish.models.policy import Policy
from burnish.models.policy_setup import PolicySetup
from burnish.models.reference import Reference, ReferenceModule, create_reference_model
from burnish.models.utils import unwrap_model_for_generation
