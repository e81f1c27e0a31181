from tests.services.browser import page  # noqa: F401
