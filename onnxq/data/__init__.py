"""What models are fed: readers of text, arrays, images and audio. sources.py chooses one."""
