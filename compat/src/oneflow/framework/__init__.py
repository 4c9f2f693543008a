from oneflow.framework import session_context

__all__ = ["session_context"]
