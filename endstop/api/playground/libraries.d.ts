// The globals that the scripts in static/vendor define.
declare const DOMPurify: import("dompurify").DOMPurify;
declare const marked: typeof import("marked");
declare const uPlot: typeof import("uplot");
