"""Runs AMD GPU code objects on the CPU, and checks them for missing waits and races."""

from rocke_emulator._driver import TARGETS, library_path
from rocke_emulator._results import Counters, KernelFault
from rocke_emulator._run import run
from rocke_emulator._traffic import Traffic, traffic

__all__ = ["TARGETS", "Counters", "KernelFault", "Traffic", "library_path", "run", "traffic"]
