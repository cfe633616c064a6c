// Media playback, which provides the current frame and timestamp to all panels.
const SEEK_OFFSET_S = 0.002; // A seek to the exact timestamp could round to the previous frame.
const VOLUME_STEP = 0.1;

class Player {
  frameIndex = 0;
  isPlaying = false;
  #timeOrigin = 0; // the `performance.now()` of timestamp 0, in seconds; used if there is no video

  // `times` are the frame timestamps, and `firstFrameIndex` is the index of times[0] in the whole clip.
  // `onFrameChange` is called when `frameIndex` changes, and `onImageChange` when `frameImage` does.
  constructor(times, firstFrameIndex, media, onFrameChange, onImageChange) {
    Object.assign(this, { times, firstFrameIndex, media, onFrameChange, onImageChange });
    const onerror = () => setBanner("The clip cannot be loaded.");
    if (media?.file.endsWith(".mp4")) {
      this.video = createElement("video", { src: media.file, preload: "auto", playsInline: true, hidden: true });
      Object.assign(this.video, { onloadeddata: onImageChange, onseeking: onImageChange, onseeked: onImageChange, onerror });
      document.body.append(this.video);
    } else if (media) {
      this.image = createElement("img", { src: media.file, onload: onImageChange, onerror });
    }
    if (times.length > 1) this.#bindControls();
  }

  get time() {
    return this.times[this.frameIndex];
  }

  // The video or image element with the current frame, or null while it is loading or seeking.
  get frameImage() {
    const { video, image } = this;
    if (video) return video.readyState >= video.HAVE_CURRENT_DATA && !video.seeking && !video.error ? video : null;
    return image?.naturalWidth ? image : null;
  }

  // Seeks to the frame nearest to `time`.
  seekTime(time) {
    const index = findTimeIndex(this.times, time);
    this.seekFrame(time - this.times[index] > this.times[index + 1] - time ? index + 1 : index);
  }

  seekFrame(frameIndex) {
    this.#setFrame(Math.max(0, Math.min(frameIndex, this.times.length - 1)));
    if (this.video) this.video.currentTime = this.time - this.media.start + SEEK_OFFSET_S;
    this.#timeOrigin = performance.now() / 1000 - this.time;
  }

  togglePlayback() {
    this.isPlaying = !this.isPlaying;
    $("play").textContent = this.isPlaying ? "Pause" : "Play";
    if (!this.isPlaying) this.video?.pause();
    this.seekFrame(this.isPlaying && this.frameIndex === this.times.length - 1 ? 0 : this.frameIndex);
    if (!this.isPlaying) return;
    this.video?.play().catch(() => {}); // The promise rejects if `pause` is called before playback starts.
    this.#updatePlayback();
  }

  #setFrame(frameIndex) {
    this.frameIndex = frameIndex;
    $("scrubber").value = this.time;
    $("timestamp").textContent = `${this.time.toFixed(2)} s, frame ${this.firstFrameIndex + frameIndex}`;
    this.onFrameChange();
  }

  #updatePlayback() {
    if (!this.isPlaying) return;
    const time = this.video ? this.media.start + this.video.currentTime : performance.now() / 1000 - this.#timeOrigin;
    const frameIndex = findTimeIndex(this.times, time);
    if (frameIndex !== this.frameIndex) this.#setFrame(frameIndex);
    this.onImageChange();
    if (frameIndex === this.times.length - 1 || this.video?.ended) this.togglePlayback();
    else requestAnimationFrame(() => this.#updatePlayback());
  }

  #setVolume(volume) {
    $("volume").value = volume;
    if (this.video) this.video.volume = $("volume").valueAsNumber;
  }

  #bindControls() {
    $("playback-controls").hidden = $("shortcuts").hidden = false;
    $("volume-label").hidden = !this.video;
    Object.assign($("scrubber"), { min: this.times[0], max: this.times.at(-1) });
    $("scrubber").oninput = () => this.seekTime($("scrubber").valueAsNumber);
    $("volume").oninput = () => this.#setVolume($("volume").valueAsNumber);
    $("play").onclick = () => this.togglePlayback();
    let unmutedVolume = 1;
    const toggleMute = () => {
      const volume = $("volume").valueAsNumber;
      this.#setVolume(volume ? 0 : unmutedVolume);
      unmutedVolume = volume || unmutedVolume;
    };
    const shortcuts = {
      " ": () => this.togglePlayback(),
      k: () => this.togglePlayback(),
      arrowleft: () => this.seekFrame(this.frameIndex - 1),
      arrowright: () => this.seekFrame(this.frameIndex + 1),
      j: () => this.seekTime(this.time - 1),
      l: () => this.seekTime(this.time + 1),
      home: () => this.seekFrame(0),
      end: () => this.seekFrame(Infinity),
      arrowup: () => this.#setVolume($("volume").valueAsNumber + VOLUME_STEP),
      arrowdown: () => this.#setVolume($("volume").valueAsNumber - VOLUME_STEP),
      m: toggleMute,
    };
    document.onkeydown = (event) => {
      const key = event.key.toLowerCase();
      if (!Object.hasOwn(shortcuts, key) || event.ctrlKey || event.metaKey || event.altKey) return;
      if (isKeyHandledByControl(event.target, key)) return;
      event.preventDefault();
      shortcuts[key]();
    };
  }
}

function isKeyHandledByControl(control, key) {
  if (control.matches("select, input[type=number]")) return true;
  if (key === " ") return control.matches("button, summary, input[type=checkbox]");
  if (control.matches("input[type=radio]")) return key === "arrowup" || key === "arrowdown";
  return key.length > 1 && control.matches("input[type=range]:not(#scrubber)");
}
