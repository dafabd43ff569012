"""Built-in problems with shipped policies: `problem, policy = dpr.tasks.load("cruise")`."""

from dpr.tasks import classic
from dpr.tasks.catalogue import NAMES, Task, load

__all__ = ["NAMES", "Task", "classic", "load"]
