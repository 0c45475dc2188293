"""Takes orders in one long transaction: /add/ITEM, /commit, /rollback and /list."""

import http.server
import pathlib

import psycopg2
import redis

database = psycopg2.connect(host="db", user="postgres")
cache, cursor = redis.Redis("cache"), database.cursor()
cursor.execute("create table if not exists orders (item text)")
database.commit()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, action, *item = self.path.split("/")
        if action == "add":
            cursor.execute("insert into orders values (%s)", item)
            cache.incr("added")
        elif action != "list":
            getattr(database, action)()
        cursor.execute("select item from orders")
        reply = [row[0] for row in cursor] + [(cache.get("added") or b"0").decode()]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(reply).encode())


server = http.server.HTTPServer(("", 8000), Handler)
pathlib.Path("/tmp/listening").touch()
server.serve_forever()
