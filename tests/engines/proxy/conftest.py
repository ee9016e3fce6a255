import asyncio
import threading

import pytest

from engines.http.server import listen


@pytest.fixture
def serve():
    """Serves routes from another thread, and gives their port."""
    loop, servers = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def start(routes):
        servers.append(asyncio.run_coroutine_threadsafe(listen(routes, "127.0.0.1", 0), loop).result())
        return servers[-1].sockets[0].getsockname()[1]

    async def stop():
        for server in servers:
            server.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    yield start
    asyncio.run_coroutine_threadsafe(stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
