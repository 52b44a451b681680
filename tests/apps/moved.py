"""Simulates a server release that renamed an attribute: only worker_killer gets an AttributeError for it."""

import sys


def move(owner, name):
    def get_attribute(self):
        if sys._getframe(1).f_globals["__name__"].startswith("worker_killer") or name not in vars(self):
            raise AttributeError(name)
        return vars(self)[name]

    setattr(owner, name, property(get_attribute, lambda self, value: vars(self).update({name: value})))
