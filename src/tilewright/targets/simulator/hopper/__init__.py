"""Hopper's own instructions in the simulator, which is strict where the card is lucky."""

from tilewright.targets.simulator.hopper.tma import Tma
from tilewright.targets.simulator.hopper.wgmma import TensorCores


class SimulatedHopper(Tma, TensorCores):
    """Workgroups on a chip that has both."""
