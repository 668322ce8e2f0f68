"""Methods that make the most of rare successes: they replay them, start near them or name them afterwards.

Two parts for the same trouble go with any method: `curriculum.revisit` and `auxiliary.observation_loss`.
"""
