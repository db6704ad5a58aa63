"""Checkpoints outside working memory."""
