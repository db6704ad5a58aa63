"""The engine for independent steps. It stores nothing per step."""
