"""Families for Hopper's own instructions: TMA fills a pipeline of stages, and wgmma multiplies straight out of it."""
