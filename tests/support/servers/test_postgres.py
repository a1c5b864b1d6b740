import psycopg
import pytest

from tests.support.servers import PostgresServer

pytestmark = pytest.mark.slow


def execute(url, statement):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.description and [value for (value,) in cursor]


def test_a_kill_keeps_what_was_committed_and_a_copy_takes_it_back():
    with PostgresServer() as server:
        url = server.create_database()
        execute(url, "CREATE TABLE numbers AS SELECT 1 AS n")
        copy = server.copy_data()
        execute(url, "INSERT INTO numbers VALUES (2)")
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("BEGIN; INSERT INTO numbers VALUES (3)")
            server.kill()
            with pytest.raises(psycopg.OperationalError):
                connection.execute("COMMIT")
        server.start()
        assert "automatic recovery in progress" in server.log()
        assert execute(url, "SELECT n FROM numbers ORDER BY n") == [1, 2]
        server.put_back(copy)
        assert execute(url, "SELECT n FROM numbers") == [1]


def test_a_test_has_a_database_of_its_own(postgres, postgres_url):
    execute(postgres.create_database(), "CREATE TABLE numbers (n int)")
    assert execute(postgres_url, "SELECT to_regclass('numbers')") == [None]
