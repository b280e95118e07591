"""Loading transformers models and running them on packed batches. The layers above use the names below."""

from burnish.models.batch import Groups, TokenBatch, TokenBudget
from burnish.models.causal_lm import CausalLM, RewardModel
from burnish.models.frozen import AnyPolicy, FrozenPolicy
from burnish.models.loading import ModelSource, embedding_rows, model_name, position_limit
from burnish.models.planner import Workload
from burnish.models.policy import Policy, PolicySetup, ProcessingClass
from burnish.models.reference import Reference, ReferenceModule, create_reference_model
from burnish.models.utils import unwrap_model_for_generation
