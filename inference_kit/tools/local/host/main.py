"""Run as a file: python main.py SETTINGS_AS_JSON. The order of these steps is the container's."""

import json
import sys
from types import ModuleType

if __name__ == "__main__":
    # A private package name prevents collisions with the script's modules.
    __package__ = "_sagemaker_host"
    sys.modules[__package__] = ModuleType(__package__)
    sys.modules[__package__].__path__ = [sys.path.pop(0)]
    settings = json.loads(sys.argv.pop())

    from .isolation import limit_imports, reject_writes

    limit_imports(settings["image_modules"], settings["strict"])
    if settings["read_only"]:
        reject_writes(settings["read_only"])

    if not settings["import_after_fork"]:
        import gevent.monkey

        gevent.monkey.patch_all()

    import logging

    import falcon
    from gunicorn.app.base import BaseApplication

    logging.basicConfig(
        format="%(process)d %(asctime)s %(levelname)-8s %(message)s", level=logging.INFO
    )
    app = falcon.App()

    class Server(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in settings["gunicorn"].items():
                if name in self.cfg.settings:
                    self.cfg.set(name, value)

        def load(self) -> object:
            from .routes import add_routes
            from .scripts import ScriptLoader

            globals()["PythonServiceResource"] = ScriptLoader
            return add_routes(app, settings)

    server = Server()
    if not settings["import_after_fork"]:
        server.wsgi()
    server.run()
