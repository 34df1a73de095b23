"""The tasks of the two papers: a sparse solver, a denoiser and a few-shot learner, and the experiments."""
