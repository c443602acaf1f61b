"""A stand-in for GitHub: git over HTTPS, the LFS store, and what `gh` asks about pull requests."""

from mocks import Internet, Reply, Request
from mocks.services import serve_git
from world import HOME

HOST = "github.com"
ROOT = HOME / "forge"
LFS_STORE = ROOT / "lfs"


def address(name: str) -> str:
    return f"https://{HOST}/team/{name}.git"


def directory(name: str):
    return ROOT / "team" / f"{name}.git"


def serve(internet: Internet):
    internet.reset()
    serve_git(internet, HOST, ROOT)
    internet.route(rf"POST {HOST}/.*/info/lfs/locks/verify", lambda _: Reply.json({}))
    internet.route(rf"POST {HOST}/.*/info/lfs/objects/batch", _lfs_batch)
    internet.route(rf"(GET|PUT) {HOST}/lfs/\w+", _lfs_object)


def _lfs_batch(request: Request) -> Reply:
    batch = request.json()
    for item in batch["objects"]:
        link = {"href": f"https://{HOST}/lfs/{item['oid']}"}
        item["actions"] = {batch["operation"]: link}
    return Reply.json({"objects": batch["objects"]})


def _lfs_object(request: Request) -> Reply:
    path = LFS_STORE / request.path.rpartition("/")[2]
    if request.method == "GET":
        return Reply(path.read_bytes())
    path.write_bytes(request.body)
    return Reply()


def serve_pull_request(internet: Internet, number: int, branch: str, is_fork: bool):
    pull_request = {
        "id": "one",
        "number": number,
        "headRefName": branch,
        "headRepository": {"id": "two", "name": "repo"},
        "headRepositoryOwner": {"login": "visitor" if is_fork else "team"},
        "isCrossRepository": is_fork,
        "maintainerCanModify": False,
    }
    repository = {
        "name": "repo",
        "owner": {"login": "team"},
        "defaultBranchRef": {"name": "main"},
        "pullRequest": pull_request,
    }
    answer = Reply.json({"data": {"repository": repository}})
    internet.route(f"POST api.{HOST}/graphql", lambda _: answer)
