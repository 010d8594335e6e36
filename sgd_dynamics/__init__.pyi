# The public names. Editors read this file, and lazy_loader imports from it on first use.

from . import callbacks as callbacks
from . import instruments as instruments
from . import stability as stability
from . import theory as theory
from .audit import OrderAudit as OrderAudit
from .audit import audit_order as audit_order
from .checkpoints import measure_checkpoints as measure_checkpoints
from .curvature import EmpiricalFisher as EmpiricalFisher
from .curvature import Fisher as Fisher
from .curvature import GradientCovariance as GradientCovariance
from .curvature import Hessian as Hessian
from .experiments.comparison import compare as compare
from .linalg import Eigenpairs as Eigenpairs
from .linalg import Estimate as Estimate
from .objective import Objective as Objective
from .run import Run as Run
from .run import Summary as Summary
from .run import load_run as load_run
from .samplers import BlockShuffle as BlockShuffle
from .samplers import EpochSampler as EpochSampler
from .samplers import FlipFlopRandomReshuffle as FlipFlopRandomReshuffle
from .samplers import FlipFlopSingleShuffle as FlipFlopSingleShuffle
from .samplers import Incremental as Incremental
from .samplers import RandomReshuffle as RandomReshuffle
from .samplers import ShuffleBuffer as ShuffleBuffer
from .samplers import SingleShuffle as SingleShuffle
from .samplers import Stratified as Stratified
from .samplers import WithReplacement as WithReplacement
from .schedules import PowerDecay as PowerDecay
from .schedules import PowerLaw as PowerLaw
from .tracker import Tracker as Tracker
from .tracker import track as track

__version__: str
