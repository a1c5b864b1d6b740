async def outcome(child):
    try:
        return await child.result()
    except Exception as error:
        return type(error).__name__
