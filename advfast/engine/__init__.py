"""The small compiler behind `freeze`: trace, fold, lower, plan, run. See docs/engine.md."""
