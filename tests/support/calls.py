"""Watching the calls that expstore makes, and stepping in before one."""

import os


def count_calls(monkeypatch, owner, name):
    """A list that gets the positional arguments of each call of the attribute."""
    calls = []
    original = getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def before_the_next_commit(monkeypatch, action):
    """Call `action` once, just before a local store next creates an entry of its log."""
    link = os.link

    def act_first(source, target):
        monkeypatch.setattr(os, "link", link)
        action()
        link(source, target)

    monkeypatch.setattr(os, "link", act_first)
