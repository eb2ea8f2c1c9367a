"""What one tab asks its feed to show. The server keeps none of it, so a feed can be taken up again at any time."""

from pydantic import BaseModel, Field

PAGE = 20  # messages that are drawn at first


class Tab(BaseModel):
    chat: str = ""
    shown: int = Field(PAGE, ge=1, le=10**6)
    lens: str = ""  # the ids of the replies whose lens is open
    prompt: str = ""  # the id of the reply whose prompt is shown
    search: str = Field("", max_length=500)
    listed: int = Field(50, ge=1, le=10**6)
    zone: int = Field(0, gt=-1440, lt=1440)  # minutes ahead of UTC
    models: bool = False  # listing them can take seconds, so it waits until the user looks
