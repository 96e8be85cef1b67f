"""Turns rules into straight-line Python, for the values that stay the same from call to call.

`rocke.expr.evaluate` defines what a rule means. A function that is made here gives the same result
or raises, and its caller then asks the interpreter, which also words the error.
"""

from rocke._specialize._forms import Forms, Specialized
from rocke._specialize._graph import FAIL, NUMBERS, Graph, Node
from rocke._specialize._source import Function

__all__ = ["FAIL", "NUMBERS", "Forms", "Function", "Graph", "Node", "Specialized"]
