from engine.conftest import device, make_engine  # noqa: F401
