"""Cilium: from settings to checks to a plan, and the jobs that carry it out or report on it."""
